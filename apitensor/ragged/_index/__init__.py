"""An index that documents are added to and deleted from."""
