"""IDAES blocks: options and tags in, labelled results out."""
