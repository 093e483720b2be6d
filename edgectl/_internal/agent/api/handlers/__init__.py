"""The API's handlers, by resource."""
