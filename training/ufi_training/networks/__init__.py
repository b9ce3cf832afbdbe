"""The networks. Each takes uint8 pixels as (batch, height, width, RGB)."""
