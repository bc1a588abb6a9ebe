"""hosts.yaml: finding it, reading it, and the settings of one host."""
