"""The training loop, and what it needs of batches and losses."""
