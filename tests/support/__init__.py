"""What the tests share: fakes, sample data, and ways to run steps and ranks."""
