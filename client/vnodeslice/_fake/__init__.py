"""The API server, caches and gate behind `vnodeslice.testing.FakeRequest`."""
