"""The API's handlers, by resource. routes.py gives each its path and its access rule.

A handler's docstring is its summary in docs/openapi.json, and the request models appear there too,
so both are public. Handlers may import the modules that `api` lists below them, but not each other.
"""
