"""Pictures made from run folders."""
