"""Making definitions and tool sets from sentences, BPMN diagrams and OpenAPI files."""
