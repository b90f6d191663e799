"""The plans (`eager`, `graph`, `xla_step`, `xla_loop`), and the tuner that picks one."""
