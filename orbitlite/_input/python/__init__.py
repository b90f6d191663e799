"""Python data as input: iterables and indexed data, seeded, verified and sought."""
