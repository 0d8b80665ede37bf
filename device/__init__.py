"""The chip: profiles, data types, memory, layouts and costs. It knows no stream."""
