"""Text in its usual formats and shapes, tokenised and packed into shards. docs/text-data.md is the reference."""
