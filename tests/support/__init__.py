"""Models and checks that several test files share."""
