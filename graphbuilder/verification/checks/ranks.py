"""A build of several ranks against itself and against one rank, which needs no reference."""

from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.checks.own_steps import located, on_every_rank, steps_of
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.report import relative_error
from graphbuilder.verification.under_test.base import CannotRunError, Mode, feed_in_steps

_TOKENS = 9


@check("ranks", applies=lambda context: context.world.size > 1)
def ranks_agree(context: VerifyContext) -> Finding:
    """Compares the ranks' results, since under MPI each user process gets its own rank's."""
    if context.is_function:
        own = context.build.outputs_by_rank(context.function_samples[0])
    else:
        (run := context.build.start(Mode.EXACT)).feed([context.sample.short[:_TOKENS]])
        own = run.outputs_by_rank()
    outputs = [
        each for process in context.world.exchange("comparing the ranks' outputs", own) for each in process
    ]
    error, rank, name = max(
        (relative_error(values, outputs[0][name]), rank, name)
        for rank, named in enumerate(outputs)
        for name, values in named.items()
    )
    tolerance, differs = context.self_tolerance, f"rank {rank}'s {name} differs from rank 0's"
    return Finding(error, tolerance, differs if error > tolerance else "every rank has the same outputs")


def _is_a_users_model(context: VerifyContext) -> bool:
    """True for a sharded build that no built-in reference describes."""
    if context.world.size == 1:
        return False
    build, source = context.build, context.source_info
    is_own_attention = source.can_be_traced and (source.is_opaque or not source.has_reference)
    return is_own_attention or (build.manifest.source.kind == "python" and build.graph.attention is None)


@check("one rank", applies=_is_a_users_model)
def one_rank(context: VerifyContext) -> Finding:
    """Holds a sharded model to itself on one rank, step by step."""
    if not context.source_info.can_be_traced:
        raise CannotRunError("it needs the model itself: pass --source model.py:NAME, or source=model")
    row = context.sample.short
    cuts = [len(row) // 2, len(row) - 1, len(row)] if context.traits.has_cache else [len(row)]
    alone = context.on_first_process(lambda: feed_in_steps(context.twin.start(Mode.EXACT), row, cuts))
    error = context.feed(row, cuts).error_from(alone)
    finding = Finding(error, context.self_tolerance, "against the same model, built for one rank")
    if error <= finding.tolerance:
        return finding
    expected = context.on_first_process(lambda: context.twins_results(row))
    return located(
        context, finding, on_every_rank(context, steps_of(context.model, row, expected, finding.tolerance))
    )
