"""Generating inputs on which networks fail, after DeepXplore (Pei et al., 2017). See docs/explore.md.

`run` draws `seeds`, and its `scheduler` hands them to workers in batches. There `ascent` steps a
`seed_search` for each, within its `constraints`, until the `oracle` sees a failure. The `writer` stores it.
"""
