from browsing import browser, echo, visit  # noqa: F401 (fixtures)
