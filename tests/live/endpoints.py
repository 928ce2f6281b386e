"""What an emulator may lack. Each probe asks through the plain client, and leaves no object behind."""

from tempfile import NamedTemporaryFile

from google.api_core.exceptions import Forbidden
from google.cloud.storage import transfer_manager
from google.resumable_media import InvalidResponse


def forgetting(blob):
    blob.upload_from_string(b"first")
    first = blob.bucket.blob(blob.name, generation=blob.generation)
    blob.upload_from_string(b"second")
    blob.delete()
    if first.exists():
        first.delete()
        return "keeps replaced generations, as a bucket with versioning does"
    return None


def uploading_in_parts(blob):
    with NamedTemporaryFile(buffering=0) as file:
        file.write(b"x")
        try:
            transfer_manager.upload_chunks_concurrently(file.name, blob, worker_type=transfer_manager.THREAD)
        except InvalidResponse as error:
            if error.response.status_code not in (404, 405, 501):
                raise
            return "has no XML multipart upload"
    return blob.delete()


def holding(blob):
    blob.temporary_hold = True
    blob.upload_from_string(b"x")
    try:
        blob.delete()
    except Forbidden:
        blob.temporary_hold = False
        blob.patch()
        return blob.delete()
    return "does not enforce holds"


NEEDS = {
    "test_a_replaced_generation_is_a_404": forgetting,
    "test_an_overwrite_changes_the_version_and_the_old_one_is_missing": forgetting,
    "test_no_other_version_is_ever_read[replaced]": forgetting,
    "test_a_large_output_is_moved_into_place_with_its_labels_and_over_nothing": uploading_in_parts,
    "test_a_hold_refuses_a_deletion_and_shows_in_the_metadata": holding,
}
