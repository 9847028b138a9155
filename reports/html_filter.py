"""The page's two menus, by library and by recipe. They work through CSS, since the page runs no script.

A choice is known by its number, so that no name from a run gets into a selector.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .figures import escape_html
from .findings import Finding
from .model import Run, family_of


@dataclass(frozen=True)
class Filter:
    libraries: Sequence[str]
    recipes: Sequence[str]
    """Each family, as `nvfp4 (any)`, and after it its recipes."""

    @staticmethod
    def of(run: Run, found: Sequence[Finding]) -> "Filter":
        """A run with little to choose from gets no menus."""
        recipes = sorted({result.recipe for result in run.results})
        libraries = sorted({name for result in run.results for name in result.backends})
        if run.audit or not found or (len(libraries) <= 2 and len(recipes) == 1):
            return Filter((), ())
        choices = dict.fromkeys(choice for recipe in sorted(recipes, key=family_of) for choice in _choices_for(recipe))
        return Filter(libraries, list(choices))

    def form(self) -> str:
        if not self.libraries:
            return ""
        menus = (_menu("library", self.libraries), _menu("recipe", self.recipes))
        return f"<form>Show only {' '.join(menus)}</form>"

    def style(self) -> str:
        rules = (
            f'body:has(#{menu} [value="{number}"]:checked) [data-{menu}]:not([data-{menu}~="{number}"])'
            for menu, choices in (("library", self.libraries), ("recipe", self.recipes))
            for number in range(len(choices))
        )
        return "".join(f"{rule} {{ display: none; }}\n" for rule in rules)

    def of_a_finding(self, finding: Finding) -> str:
        return self._attributes(finding.backends, [each for recipe in finding.recipes for each in _choices_for(recipe)])

    def of_a_row(self, backends: Iterable[str], family: str) -> str:
        return self._attributes(
            backends, [each for each in self.recipes if family in (each, family_of(each.removesuffix(" (any)")))]
        )

    def tally(self, total: int) -> str:
        """The style sheet puts before it how many of the section's findings are shown."""
        return f'<p class="aside tally"> of {total:,} shown</p>' if self.libraries else ""

    def _attributes(self, backends: Iterable[str], recipes: Iterable[str]) -> str:
        if not self.libraries:
            return ""
        return f' data-library="{_numbers(self.libraries, backends)}" data-recipe="{_numbers(self.recipes, recipes)}"'


def _choices_for(recipe: str) -> tuple[str, str]:
    return f"{family_of(recipe)} (any)", recipe


def _numbers(choices: Sequence[str], chosen: Iterable[str]) -> str:
    wanted = set(chosen)
    return " ".join(str(number) for number, choice in enumerate(choices) if choice in wanted)


def _menu(name: str, choices: Sequence[str]) -> str:
    options = "".join(f'<option value="{number}">{escape_html(text)}</option>' for number, text in enumerate(choices))
    return f'<label>{name} <select id="{name}"><option value="">all</option>{options}</select></label>'
