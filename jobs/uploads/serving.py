"""Giving a stored upload to the tasks that run in it, and forgetting it once none has for a while."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import groupby

from django.core import signing
from django.core.cache import cache
from django.core.files.storage import storages
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from accounts.models import User
from jobs.models import Attempt, Blob, Job, Pack, Upload
from muster.specs.archives import Member, header, pieces, tar_stream
from muster.specs.errors import CannotRun, Forbidden
from muster.specs.launch import Code
from muster.specs.uploads import Entry

KEPT_FOR = timedelta(days=30)
CODE_ROUTE = "/api/v1/attempt/code/"
_HASHES_PER_QUERY = 900


def blobs_of(owner_id: int, hashes: Collection[str]) -> dict[str, Blob]:
    wanted, own = list(hashes), Blob.objects.filter(owner=owner_id).select_related("pack")
    batches = (wanted[at : at + _HASHES_PER_QUERY] for at in range(0, len(wanted), _HASHES_PER_QUERY))
    return {blob.sha256: blob for batch in batches for blob in own.filter(sha256__in=batch)}


def find_upload(owner: User, digest: str) -> Upload:
    if upload := Upload.objects.filter(owner=owner, digest=digest).defer("entries").first():
        return upload
    message = f"You have no such upload. One is kept for {KEPT_FOR.days} days after its last job."
    raise CannotRun.at(
        "upload", f"{message} Send the folder again, with `muster run` or `muster apply --upload`."
    )


def _signer() -> signing.Signer:
    return signing.Signer(salt="muster.code")


def code_for(attempt: Attempt, upload: Upload) -> Code:
    # The rows are read here, since a submitter may ask for the stream in a thread of its own.
    read = _reader(upload)

    def checksum() -> str:
        digest = hashlib.sha256()
        for piece in read():
            digest.update(piece)
        return digest.hexdigest()

    def known_checksum() -> str:
        return str(cache.get_or_set(f"upload-{upload.pk}-{upload.digest}", checksum))

    return Code(read=read, sha256=known_checksum, route=CODE_ROUTE, token=_signer().sign(attempt.key))


def read_code(token: str) -> Iterator[bytes]:
    try:
        key = _signer().unsign(token)
    except signing.BadSignature:
        key = ""
    if not (
        upload := Upload.objects.filter(jobs__attempts__key=key, jobs__attempts__finished_at=None).first()
    ):
        raise Forbidden.at("", "This is not the token of an attempt that is under way and has an upload.")
    return _reader(upload)()


def _reader(upload: Upload) -> Callable[[], Iterator[bytes]]:
    entries = [Entry(*one) for one in upload.entries]
    blobs = blobs_of(upload.owner_id, {entry.sha256 for entry in entries if entry.size})
    return lambda: tar_stream(_members(entries, blobs))


def _members(entries: Sequence[Entry], blobs: Mapping[str, Blob]) -> Iterator[Member]:
    """Pack by pack, so that each is opened once."""

    def place(entry: Entry) -> tuple[str, int]:
        return (blobs[entry.sha256].pack.file, blobs[entry.sha256].offset) if entry.size else ("", 0)

    yield from (
        (header(one.path, executable=one.executable, link=one.link), ()) for one in entries if not one.size
    )
    with_content = sorted((entry for entry in entries if entry.size), key=place)
    for file, group in groupby(with_content, lambda entry: place(entry)[0]):
        with storages["logs"].open(file) as pack:
            for entry in group:
                pack.seek(place(entry)[1])
                yield (
                    header(entry.path, size=entry.size, executable=entry.executable),
                    pieces(pack, entry.size, file),
                )


def forget_old_uploads() -> None:
    long_ago = timezone.now() - KEPT_FOR
    in_use = Job.objects.filter(Q(finished_at=None) | Q(finished_at__gt=long_ago), upload__isnull=False)
    old = Upload.objects.filter(sent_at__lt=long_ago).exclude(pk__in=in_use.values("upload"))
    if not old.exists():
        return
    with transaction.atomic():
        old.defer("entries").delete()
        files = list((unused := Pack.objects.filter(uploads=None)).values_list("file", flat=True))
        unused.delete()
    for file in files:
        storages["logs"].delete(file)
