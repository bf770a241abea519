"""What each built-in model should compute, in NumPy. It shares no arithmetic with the compiler."""
