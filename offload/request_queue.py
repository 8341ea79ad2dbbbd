from offload.runtime import QueuedRequest, RequestQueue

__all__ = ["QueuedRequest", "RequestQueue"]
