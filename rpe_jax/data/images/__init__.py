"""Image files: in folders, or in the records of tensorflow-datasets."""
