"""BPMN 2.0 diagrams to definitions, and back."""
