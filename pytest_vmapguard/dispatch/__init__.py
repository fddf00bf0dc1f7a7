"""The one home of torch's private API."""
