"""Uploading a model."""

from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from ..utils.filesystem import list_files
from ..utils.hub import LOGIN_ADVICE, describe_hub_error, limit_hub_timeout
from .model_card import CARD_FILE, ModelDescription, update_card_text
from .model_files import BASE_RECORD_FILE, MODEL_INDEX_FILE, is_model_file, is_pipeline_index


def check_push_access(repo_id: str, private: bool | None, token: str | None = None) -> str:
    """Verify that a push would succeed and would not publish by accident. Nothing is created.

    Args:
        repo_id: The repository, with or without its namespace.
        private: Unless it is `False`, an existing public repository is refused.
        token: By default, the stored login.

    Returns:
        The repository's full id.

    Raises:
        PermissionError: If there is no valid login, it cannot write to the repository, or the repository is public.
    """
    validate_repo_id(repo_id)
    if not (token or get_token()):
        raise PermissionError(f"Pushing to the Hub needs a login. {LOGIN_ADVICE}")
    api = HfApi(token=token)
    try:
        account = api.whoami()
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        raise PermissionError(
            f"The Hub did not accept the login: {describe_hub_error(error)} {LOGIN_ADVICE}"
        ) from error
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise PermissionError(f"This Hub token can only read, and pushing needs one that can write. {LOGIN_ADVICE}")

    repo_id = repo_id if "/" in repo_id else f"{account['name']}/{repo_id}"
    organizations = [entry["name"] for entry in account.get("orgs", []) if entry.get("roleInOrg") != "read"]
    namespaces = [account["name"], *organizations]
    if repo_id.partition("/")[0].lower() not in map(str.lower, namespaces):
        raise PermissionError(f"This login cannot write to {repo_id}. Its namespaces are: {', '.join(namespaces)}.")
    try:
        is_public = not api.model_info(repo_id).private
    except RepositoryNotFoundError:
        is_public = False
    if is_public and private is not False:
        raise PermissionError(
            f"{repo_id} exists and is public. To publish there, pass `private=False`, or `--hub_private_repo false` "
            "to the trainer."
        )
    return repo_id


def upload_model(
    directory: Path,
    repo_id: str,
    description: ModelDescription,
    private: bool | None,
    token: str | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
) -> str:
    """Upload a directory that holds only a model, and its card, in one commit.

    The commit deletes the remaining files of a model that this package pushed earlier, since an old whole model would
    be loaded instead of a new adapter. They stay in the repository's history.

    Returns:
        The commit's URL.

    Raises:
        PermissionError: See `check_push_access`.
        ConnectionError: If the upload fails.
    """
    repo_id, api = check_push_access(repo_id, private, token), HfApi(token=token)
    files: dict[str, Path | bytes] = {name.as_posix(): directory / name for name in list_files(directory)}
    try:
        with limit_hub_timeout():
            api.create_repo(repo_id, private=private is not False, exist_ok=True)
            remote_names = api.list_repo_files(repo_id)
            old_card = Path(api.hf_hub_download(repo_id, CARD_FILE)).read_bytes() if CARD_FILE in remote_names else None
            if (card := update_card_text(old_card, repo_id, description)) is not None:
                files[CARD_FILE] = card.encode()
            has_pipeline = MODEL_INDEX_FILE in remote_names and is_pipeline_index(
                Path(api.hf_hub_download(repo_id, MODEL_INDEX_FILE))
            )
            stale_names = [
                name
                for name in remote_names
                if name not in files and is_model_file(name, has_pipeline, BASE_RECORD_FILE in remote_names)
            ]
            operations: list[CommitOperation] = [
                *map(CommitOperationDelete, stale_names),
                *map(CommitOperationAdd, files, files.values(), strict=True),
            ]
            commit = api.create_commit(
                repo_id, operations, commit_message=commit_message or "Upload model", create_pr=create_pr
            )
    except Exception as error:
        raise ConnectionError(
            f"The push to {repo_id} failed: {describe_hub_error(error)} Call `push_to_hub` again to retry."
        ) from error
    return commit.commit_url
