"""Reads a container image into a root file system. The image is untrusted.

reading.py is the entry point. An image comes from local.py or from remote.py, which uses
references.py and logins.py. documents.py parses its JSON, layer_archives.py reads each layer's tar
file into the cache, and changesets.py applies the result.
"""
