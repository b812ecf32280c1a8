"""What is made of a profile's records: a table, a trace and a picture."""
