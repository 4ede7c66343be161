"""What other libraries need to be told about our types."""
