"""Reads and validates the YAML that users write. It depends on no other package of edgectl.

document.py and bulk_document.py parse a file into plain text values. units.py, fields.py and
traffic.py read single values. model.py is the typed model of chain.yaml, and quotas.py of quotas.
isolations.py is the table of the isolations that those files and the commands may name.
"""
