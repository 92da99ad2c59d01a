"""The operating system: threads, forks, child processes, and every call that only POSIX has."""
