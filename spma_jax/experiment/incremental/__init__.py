"""The class-incremental protocol: tasks of new classes, learned one after another."""
