"""The one way in which tests and benchmarks reach into a session, so that a change inside has one place to follow."""


def state_of(session):
    return session._state


def gpu_of(session):
    return state_of(session).gpu


def program_of(session):
    """The program of the plain model, with no overridden initializer and no cache in place."""
    return state_of(session).program


def manager_of(session, index=0):
    return program_of(session).managers[index]


def profile_manager_of(session, index=0):
    return manager_of(session, index).runner.profile_manager


def engine_of(session, index=0):
    """The engine that new runs get."""
    return profile_manager_of(session, index).engine


def slots_of(session, index=0):
    return profile_manager_of(session, index)._current.slots


def histories_of(session, index=0):
    """The shapes that an engine's runner remembers: one history for each set of KV caches in place."""
    return list(manager_of(session, index).runner._histories.values())


def pending_build(session, index=0):
    return state_of(session).builds.pending(manager_of(session, index))


def machine_of(emulator):
    """The emulator's state: its memory, streams and injected faults."""
    return emulator._machine


def cuda_objects_of(emulator):
    """The events and graphs that have been created and not yet destroyed."""
    return emulator.cudart._objects


def finish_builds(session):
    """Waits for the builds and repairs that are queued."""
    state_of(session).builds.join()


def unread_flags_of(session, index=0):
    """The overflow flags of the runs on the user's stream that have not waited."""
    return manager_of(session, index)._checker.watch.unread
