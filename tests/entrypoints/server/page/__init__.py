"""A package, so that its tests can share one browser and no other test meets Playwright's event loop."""
