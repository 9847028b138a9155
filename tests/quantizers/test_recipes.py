import pytest

from samebits.backends import Recipe, UsageError
from samebits.backends.spec.offers import is_among
from samebits.backends.spec.recipes import expand
from samebits.harness.run.plan import named_recipes


def test_every_recipe_has_its_own_text_and_slug_and_parses_back():
    recipes = named_recipes(["all", "codebook", "nvfp4:bound=448,rule=mse"])
    assert [Recipe.parse(str(recipe)) for recipe in recipes] == recipes
    assert len({recipe.slug for recipe in recipes}) == len(recipes)


def test_defaults():
    assert str(Recipe.parse("nvfp4")) == "nvfp4:rule=static6,block=1x16"
    assert [Recipe.parse(f"nvfp4:rule={rule}").numerator for rule in ("static6", "static4", "mae")] == [
        2688,
        1792,
        1536,
    ]
    assert [Recipe.parse(f"codebook:map={name}").block for name in ("dynamic", "nf4")] == [(1, 4096), (1, 64)]


def test_an_option_left_out_stands_for_all_its_values():
    assert [len(expand(text)) for text in ("nvfp4", "nvfp4:rule=mse", "mxfp6", "fp8:pow2=true")] == [10, 2, 8, 8]


def test_a_quiet_option_changes_no_text_and_is_tried_only_by_name_or_in_a_selection():
    assert str(Recipe.parse("fp8:scale=dynamic,experts=none,bound=448")) == "fp8:block=1x128,pow2=false,element=e4m3"
    assert [str(recipe) for recipe in expand("int8")] == ["int8"]
    assert 10 < sum(recipe not in expand(recipe.family) for recipe in named_recipes(["all"])) < 25


def test_spelling_is_forgiven():
    assert Recipe.parse(" NVFP4: Rule = Abs_Max, BLOCK=16X16") == Recipe.parse("nvfp4:rule=absmax,block=16x16")
    assert Recipe.parse("FP8_Experts:pow2=True").pow2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nvpf4", "did you mean nvfp4"),
        ("nvfp4:rul=mse", "did you mean rule"),
        ("nvfp4:rule=static", "static6 or static4"),
        ("nvfp4:rule", "needs a value"),
        ("nvfp4:rule=mse,rule=mae", "given twice"),
        ("codebook:block=-4", "whole number"),
        ("nvfp4:scale=row,block=16x16", "needs block=1x16"),
        ("fp8:element=e4m3fnuz,bound=448", "beyond the largest e4m3fnuz value, 240"),
        ("int8:block=1x8192", "write block=row"),
        ("", "choose from nvfp4"),
    ],
)
def test_mistakes_name_the_way_out(text, message):
    with pytest.raises(UsageError, match=message):
        Recipe.parse(text)


@pytest.mark.parametrize(
    ("offer", "recipe", "offered"),
    [
        ("fp8:block=1x128|128x1", "fp8:block=128x1", True),
        ("fp8:block=1x128|128x1", "fp8:block=tensor", False),
        ("fp8:block=1x128|128x1", "fp8:pow2=true", False),
        ("nvfp4:rule=static6|mse", "nvfp4:rule=mse,bound=256", True),
        ("nvfp4:rule=static6|mse", "nvfp4:rule=mse,bound=448", False),
        ("codebook:block=*", "codebook:block=77", True),
        ("fp8", "fp8-experts", False),
    ],
)
def test_an_offer_leaves_out_what_it_does_not_name(offer, recipe, offered):
    assert is_among(Recipe.parse(recipe), [offer]) == offered
