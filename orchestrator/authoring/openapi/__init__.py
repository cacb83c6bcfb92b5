"""From an OpenAPI file to a declarative tool set."""
