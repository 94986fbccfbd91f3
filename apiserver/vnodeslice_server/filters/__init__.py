"""The filters before the endpoints: authentication, flow control, authorization, audit and metrics."""
