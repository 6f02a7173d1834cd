from unittest import mock

import huggingface_hub
import pytest

import jgemma
from jgemma import JGemmaError
from tests.formats import folders


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    home = tmp_path_factory.mktemp("secret-place")
    (folders.save(home / "base") / "README.md").write_text("---\nlicense: apache-2.0\n---\nHello")
    return jgemma.export(jgemma.load(home / "base"), home / "out")


def test_the_card_names_the_base_and_its_licence_and_no_path(exported):
    card = huggingface_hub.ModelCard.load(exported / "README.md")
    assert (card.data.license, card.data.library_name) == ("apache-2.0", "transformers")
    assert "`base`" in card.text and "secret-place" not in card.content


def test_an_upload_is_private_unless_asked(exported, monkeypatch):
    monkeypatch.setattr(
        huggingface_hub, "HfApi", make := mock.create_autospec(huggingface_hub.HfApi)
    )
    api = make.return_value
    jgemma.push_to_hub(exported, "me/model")
    assert api.create_repo.call_args.kwargs["private"] and api.upload_folder.call_count == 1
    api.repo_info.return_value.private = False
    with pytest.raises(JGemmaError, match="is public"):
        jgemma.push_to_hub(exported, "me/model")
    with pytest.raises(JGemmaError, match="not an export"):
        jgemma.push_to_hub(exported.parent, "me/model", private=False)
    assert api.upload_folder.call_count == 1
