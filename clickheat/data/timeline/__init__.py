"""Events as sorted arrays with sessions, and what is derived from them: item statistics, the catalog, event names."""
