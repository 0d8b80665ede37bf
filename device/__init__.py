"""The chip: profiles, data types, memory, layouts and costs. Streams are a layer above."""
