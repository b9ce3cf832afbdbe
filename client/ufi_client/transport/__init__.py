"""gRPC calls, retries and credentials."""
