"""From a name or an object to a method, and the settings that it runs with."""
