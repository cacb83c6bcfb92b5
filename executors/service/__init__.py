"""Running skills for an orchestrator in another process."""
