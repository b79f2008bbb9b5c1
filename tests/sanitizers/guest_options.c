/* A guest has no variables of ours. The leak check would need ptrace, which guests lack. */
const char *__asan_default_options(void)
{
    return "detect_leaks=0:quarantine_size_mb=4";
}
