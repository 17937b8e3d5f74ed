"""From a rule to an algorithm, whose state holds the whole model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fedjax_act.data.clients import Cohort
from fedjax_act.errors import InputError, check_number
from fedjax_act.federated import cohort_training, rounds
from fedjax_act.federated.constants import (
    never_stepped,
    unwritten,
    with_stand_ins,
    without_gradient,
    without_stand_ins,
)
from fedjax_act.federated.freezing import Fixed, frozen_by
from fedjax_act.federated.keywords import ClientOptimizer, Rate, check_options, check_supported
from fedjax_act.federated.loss import Loss, Variables
from fedjax_act.federated.optimizers import check_optimizer
from fedjax_act.federated.recipe import Recipe
from fedjax_act.federated.rule import Rule, overrides
from fedjax_act.federated.sharing import sharing_of
from fedjax_act.federated.state import Algorithm, RoundInfo, State, on_models
from fedjax_act.trees import PyTree, copied, count_rows, take_rows


def federate(
    rule: Rule,
    loss: Loss,
    optimizer: ClientOptimizer,
    *,
    rate: Rate | None = None,
    rate_factor: Callable[[jax.Array], ArrayLike] | None = None,
    **options: Any,
) -> Algorithm:
    """Makes the algorithm that `rule` describes.

    Args:
        rule: An instance of a subclass of `Rule`, such as `FedDyn(alpha=0.1)`.
        loss: As for `fedavg`.
        optimizer: As for `fedavg`.
        rate: The optimiser's learning rate, or a function from the number of rounds done to it.
            Only a rule that reads `visit.rate` or `tally.rate` needs it.
        rate_factor: A function from the number of rounds done to the share of the full rate that
            the next round has. By default it is `rate` over the first round's.
        **options: Those of `fedavg`, of which `batch_size` is required.
    """
    if not isinstance(rule, Rule):
        raise InputError(f"rule must be an instance of a subclass of Rule, not {rule!r}.")
    if not (rate is None or callable(rate)):
        check_number("rate", rate, "above 0", lambda value: value > 0)
    if not callable(optimizer):
        check_optimizer(optimizer)
    checked = check_options(options)
    check_supported(type(rule).__name__, rule.unsupported, checked)
    whole = _WholeModel(Recipe(rule, loss, optimizer, rate, rate_factor, checked))
    return Algorithm(
        init=whole.init,
        step=whole.step,
        client_models=whole.client_models,
        personal=whole.personal,
        adapted=whole.adapted,
        join=whole.join,
        predict=whole.predict,
        _recipe=whole.recipe,
    )


def rule_without_frozen(
    rule: Rule, variables: Variables, freeze: Sequence[str]
) -> tuple[Rule, Fixed]:
    """Returns the rule for the part of the model that trains, and the part that is frozen."""
    if not freeze:
        return rule, Fixed()
    return rule.for_whole_model(variables), frozen_by(variables, freeze)


def own_model(rule: Rule, variables: Variables, memory: PyTree, freeze: Sequence[str]) -> Variables:
    """Returns a client's own model, from the server's whole model and the client's memory."""
    if not overrides(rule, "personalize"):
        return variables
    rule, fixed = rule_without_frozen(rule, variables, freeze)
    inside = fixed.inside(variables)
    own = rule.personalize(with_stand_ins(inside), memory)
    return fixed.outside(without_stand_ins(own, inside))


@dataclass(frozen=True, eq=False)
class _WholeModel:
    """Takes what does not train out of a state before each call, and puts it back afterwards."""

    recipe: Recipe

    def init(self, key: jax.Array, variables: Variables, *, clients: int | None = None) -> State:
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise InputError('variables must be a dict with the trained values under "params".')
        # Copies, so that donating the state leaves the caller's arrays alone.
        variables = jax.tree.map(copied, dict(variables))
        recipe = self._without_frozen(variables)
        state = rounds.init(recipe, key, recipe.fixed.inside(variables), clients)
        state = on_models(state, recipe.fixed.outside)
        return replace(state, tested_variables=jax.tree.map(jnp.copy, state.tested_variables))

    def step(self, state: State, data: PyTree, cohort: Cohort) -> tuple[State, RoundInfo]:
        recipe = self._without_constants(state, data)
        if cohort.briefing is not None:
            cohort = replace(cohort, briefing=cohort.briefing.on_variables(recipe.fixed.inside))
        state, info = rounds.step(recipe, on_models(state, recipe.fixed.inside), data, cohort)
        return on_models(state, recipe.fixed.outside), info

    def client_models(self, state: State, data: PyTree, cohort: Cohort) -> Variables:
        return self._models(cohort_training.client_models, state, data, cohort)

    def adapted(self, state: State, data: PyTree, cohort: Cohort) -> Variables:
        tested = replace(state, variables=state.tested)
        return self._models(cohort_training.adapted_models, tested, data, cohort)

    def personal(self, state: State, client: ArrayLike) -> Variables:
        memory = take_rows(state.client_memory, client)
        return own_model(self.recipe.rule, state.variables, memory, self.recipe.options.freeze)

    def join(self, state: State, data: PyTree, cohort: Cohort) -> State:
        if not jax.tree.leaves(state.client_memory):
            return state
        recipe = self._without_constants(state, data)
        inside = on_models(state, recipe.fixed.inside)
        kept = cohort_training.newcomers_memory(recipe, inside, data, cohort)
        memory = rounds.write_rows(state.client_memory, cohort, kept, cohort.sizes > 0)
        return replace(state, client_memory=memory)

    def predict(
        self, state: State, client: ArrayLike, logits: jax.Array, features: jax.Array | None
    ) -> jax.Array:
        rule, _ = rule_without_frozen(self.recipe.rule, state.variables, self.recipe.options.freeze)
        memories = rule.broadcast(state.server_memory), take_rows(state.client_memory, client)
        outputs = rule.predict(logits, features, *memories)
        if jnp.shape(outputs) != logits.shape:
            raise InputError(
                f"predict must return the logits' shape, {logits.shape}, not {jnp.shape(outputs)}."
            )
        return outputs

    def _models(
        self,
        compute: Callable[[Recipe, State, PyTree, Cohort], Variables],
        state: State,
        data: PyTree,
        cohort: Cohort,
    ) -> Variables:
        recipe = self._without_constants(state, data)
        stacked = compute(recipe, on_models(state, recipe.fixed.inside), data, cohort)
        return jax.vmap(recipe.fixed.outside)(stacked)

    def _without_frozen(self, variables: Variables) -> Recipe:
        rule, fixed = rule_without_frozen(self.recipe.rule, variables, self.recipe.options.freeze)
        sharing = sharing_of(rule, fixed.inside(variables))
        return replace(self.recipe, rule=rule, fixed=fixed, sharing=sharing)

    def _without_constants(self, state: State, data: PyTree) -> Recipe:
        recipe = self._without_frozen(state.variables)
        options = recipe.options
        variables = recipe.fixed.inside(state.variables)
        loss = recipe.fixed.around(recipe.loss)
        batch_size = min(options.batch_size, count_rows("data", data))

        def batch() -> PyTree:
            samples = take_rows(data, jnp.arange(batch_size))
            return options.augment(state.key, samples) if options.augment else samples

        marks = unwritten(loss, variables, batch)
        # Finding parameters costs a trace of the gradient, and only noise could move them.
        if options.privacy or options.attack:
            params = never_stepped(recipe.optimizer_at(state.round), variables["params"])
            if not overrides(recipe.rule, "local_loss"):  # That may use what the task does not.
                unused = without_gradient(loss, variables, batch)
                params = jax.tree.map(max, params, unused)
            marks["params"] = params
        if not any(jax.tree.leaves(marks)):
            return recipe
        constants = jax.tree.map(
            lambda leaf, marked: jnp.asarray(leaf) if marked else None, variables, marks
        )
        return replace(recipe, fixed=Fixed(recipe.fixed.frozen, constants))
