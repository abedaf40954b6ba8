"""The parts of an MLA kernel, for sparse and for paged attention: some warps load, some weigh, some sum the values."""
