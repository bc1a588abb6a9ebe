"""From data files to rows, tokens and packed batches."""
