"""Record files are read as people save them, or an error names the file and the cause."""

import gzip
import re
import zlib

import pytest
import tensorflow as tf

from orbitlite._input import pipelines
from orbitlite._input.errors import DataChanged
from orbitlite.data import RecordFiles
from tests._input.records.record_files import COMPRESS, FORMATS, read_all, write, write_numbers

LINES = [b"1,caf\xc3\xa9", b"2, b ", b"3,"]
TEXT = b"\n".join(LINES) + b"\n"
SAVED_AS = {
    "no last newline": TEXT[:-1],
    "crlf": TEXT.replace(b"\n", b"\r\n"),
    "byte-order mark": b"\xef\xbb\xbf" + TEXT,
    "blank lines": b"\n \r\n" + TEXT.replace(b"\n", b"\n\n\t\n"),
    "mark and blank line": b"\xef\xbb\xbf\r\n" + TEXT,
}


def names_of(pattern):
    return [file.path.rpartition("/")[2] for file in RecordFiles(pattern, 1, len).listing.files]


@pytest.mark.parametrize("form", FORMATS)
def test_the_format_is_told_by_content(tmp_path, form):
    write(tmp_path / "misnamed.gz", LINES, *form)
    assert read_all(tmp_path) == LINES


@pytest.mark.parametrize("record", [b"", b"\0" * 100, b"x" * 0x8B1F, b"x" * 0x9C78], ids=len)
def test_a_tfrecord_may_be_empty_or_have_a_length_that_looks_like_compression(tmp_path, record):
    write(tmp_path / "data", [record] * 5)
    assert read_all(tmp_path, workers=3) == [record] * 5


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("compression", ["plain", "gzip"])
def test_lines_read_like_clean_ones(tmp_path, content, compression):
    (tmp_path / "data").write_bytes(COMPRESS[compression](content))
    for workers in (1, 7):
        assert sorted(read_all(tmp_path, workers=workers)) == LINES
        assert sorted(read_all(tmp_path, header=True, workers=workers)) == LINES[1:]


@pytest.mark.parametrize("line", ["y,x", "3,4"])
def test_files_with_other_columns_or_without_their_header_are_refused(tmp_path, line):
    (tmp_path / "a").write_bytes(b"x,y\n1,2\n")
    (tmp_path / "b").write_bytes(b"\xef\xbb\xbfx,y\r\n")
    (tmp_path / "c").write_text(f"{line}\n5,6\n")
    with pytest.raises(ValueError, match=f"/b begins with 'x,y' and .*/c with '{line}'"):
        RecordFiles(tmp_path, 1, len, header=True)


def test_text_may_begin_like_zlib(tmp_path):
    assert read_all(write(tmp_path / "data", [b"x^2 + y^2"], "lines")) == [b"x^2 + y^2"]


@pytest.mark.parametrize("kind", ["tfrecord", "lines"])
def test_gzip_files_joined_by_cat_are_read_whole(tmp_path, kind):
    path = write(tmp_path / "data", LINES, kind, "gzip")
    path.write_bytes(path.read_bytes() * 2)
    assert read_all(path) == LINES * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.decode().encode("utf-16"), "UTF-16"),
        (TEXT.decode().encode("utf-16-be"), "UTF-16"),
        (gzip.compress(TEXT.decode().encode("utf-16-le")), "UTF-16"),
        (TEXT.replace(b"\n", b"\r"), "carriage return"),
        (b"PK\x03\x04" + TEXT, "zip"),
        (b"\5" + bytes(20), "damaged at byte 0"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, content, cause):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(ValueError, match=f"/data .*{cause}"):
        RecordFiles(tmp_path, 1, len)


@pytest.mark.parametrize("within", [2, 9, 14, 22])  # The length, its CRC, the data, its CRC.
@pytest.mark.parametrize("damage", ["flipped", "cut"])
@pytest.mark.parametrize(("compression", "workers"), [("plain", 1), ("plain", 2), ("zlib", 1)])
@pytest.mark.parametrize("count", [100, 2100])  # A small file has a reader of its own.
@pytest.mark.sampled
def test_a_damaged_record_names_its_file_and_offset(
    tmp_path, within, damage, compression, workers, count
):
    path = write_numbers(tmp_path, [count]) / "part-000"
    content, offset = (
        bytearray(path.read_bytes()),
        count // 2 * 24,
    )  # Where the second worker starts.
    content[offset + within] ^= 1
    path.write_bytes(COMPRESS[compression](content[: offset + within if damage == "cut" else None]))
    with pytest.raises(tf.errors.DataLossError, match=f"part-000 is damaged at .*byte {offset}: "):
        read_all(tmp_path, workers=workers)


@pytest.mark.parametrize("kind", ["tfrecord", "lines"])
@pytest.mark.parametrize("window_bits", [15, 31], ids=["zlib", "gzip"])
def test_a_compressed_file_that_is_cut_off_between_records_is_damaged(tmp_path, kind, window_bits):
    content = write(tmp_path / "data", LINES, kind).read_bytes()
    deflater = zlib.compressobj(wbits=window_bits)
    (tmp_path / "data").write_bytes(deflater.compress(content) + deflater.flush(zlib.Z_SYNC_FLUSH))
    with pytest.raises(tf.errors.DataLossError, match=f"byte {len(content)}: truncated"):
        read_all(tmp_path)


@pytest.mark.parametrize("count", [1, 3])
def test_records_that_hold_tfrecords_are_never_misread(tmp_path, count):
    inner = write(tmp_path / "data", [b"inner"] * 20).read_bytes()
    assert read_all(write(tmp_path / "data", [inner] * count)) == [inner] * count
    with pytest.raises(tf.errors.DataLossError, match="holds other TFRecords"):
        read_all(tmp_path, workers=2)


def test_patterns_paths_and_folders_find_the_files_without_litter(tmp_path):
    for name in ("b[1]", "a", "day=2/c", "_SUCCESS", ".a.crc", "a.crc", "_temporary/0/d"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_bytes(TEXT)
    (tmp_path / "empty").touch()
    for pattern in (tmp_path, f"{tmp_path}/", f"{tmp_path}/*", f"file://{tmp_path}/*"):
        assert names_of(pattern) == ["a", "b[1]", "c"]
    assert names_of([tmp_path / "b[1]", f"{tmp_path}/[ab]*"]) == ["b[1]", "a"]
    assert names_of(tmp_path / "_SUCCESS") == ["_SUCCESS"]


@pytest.mark.parametrize("form", [("tfrecord", "plain"), ("tfrecord", "gzip"), ("lines", "plain")])
def test_files_of_another_file_system_are_read_through_gfile(tmp_path, form):
    folder = f"ram://{tmp_path.name}"
    for name in ("part-0", "part-1", "_SUCCESS"):
        with tf.io.gfile.GFile(f"{folder}/{name}", "wb") as file:
            file.write(write(tmp_path / name, LINES, *form).read_bytes())
    assert sorted(read_all(f"{folder}/*", workers=3)) == sorted(LINES * 2)


def test_remote_files_of_the_same_names_and_sizes_are_told_apart(tmp_path):
    def listing(day):
        for index in range(9):
            with tf.io.gfile.GFile(f"ram://{tmp_path.name}/{day}/part-{index}", "w") as file:
                file.write(f"{day},{index}\n")
        return RecordFiles(f"ram://{tmp_path.name}/{day}/*", 1, len).listing

    with pytest.raises(DataChanged, match="part-0, part-3, part-6 were changed"):
        listing(2).in_order_of(listing(1).description)


def test_wrong_patterns_are_refused(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "nothing.gz").write_bytes(gzip.compress(b""))
    with pytest.raises(ValueError, match="all empty"):
        RecordFiles(tmp_path, 1, len)
    records, text = write(tmp_path / "records", LINES), write(tmp_path / "README", LINES, "lines")
    for pattern, message in [
        ([records, tmp_path / "train-*"], "train-*', which matches no file"),
        (tmp_path, f"TFRecord files, such as {records}, and text, such as {text}"),
        ([], "`pattern` is []"),
        ("s3://bucket/*", "`pattern` starts with s3://"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            RecordFiles(pattern, 1, len)
    with pytest.raises(ValueError, match="`header` is True"):
        RecordFiles(records, 1, len, header=True)


def test_tensorflow_cannot_rewrite_a_dataset_with_byte_offsets(tmp_path):
    arguments = {"compression_type": "", "buffer_size": 1, "byte_offsets": [0]}
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=[str(write(tmp_path / "a", LINES))], **arguments
    )
    dataset = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
    assert len([*dataset.with_options(pipelines.on_demand())]) == len(LINES)
    with pytest.raises(tf.errors.InternalError, match="3 inputs specified of 4"):
        iter(dataset)


def test_tensorflow_overlooks_a_file_that_is_cut_off_in_a_header(tmp_path):
    path = write_numbers(tmp_path, [2]) / "part-000"
    path.write_bytes(path.read_bytes()[:30])
    assert len([*tf.data.TFRecordDataset(str(path))]) == 1
