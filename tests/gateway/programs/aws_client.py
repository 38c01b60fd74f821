"""Uses boto3 with the credentials of its environment."""

import io
import os
import sys
import urllib.request

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

# Later versions would send a checksum after the body, in a framing that the test's server lacks.
os.environ["AWS_REQUEST_CHECKSUM_CALCULATION"] = "when_required"
place = {"endpoint_url": "https://aws.test", "region_name": "eu-west-1"}
s3 = boto3.client("s3", config=Config(signature_version="s3v4", s3={"addressing_style": "path"}), **place)
target = {"Bucket": "bucket", "Key": "a folder//é+&=.bin"}
data = os.urandom(20 << 20)
try:
    stored = s3.put_object(Body=data, Metadata={"note": "two  spaces", "key": os.environ["AWS_SECRET_ACCESS_KEY"]}, **target)
except ClientError as error:
    print(error.response["Error"]["Code"])
    sys.exit()
print("stored")

copy = io.BytesIO()
s3.download_fileobj(Fileobj=copy, **target)
print("ranges agree" if copy.getvalue() == data else "ranges differ")
url = s3.generate_presigned_url("get_object", {**target, "ResponseContentType": "a/b; c=d"})
print("presigned", urllib.request.urlopen(url).status)
sts = boto3.client("sts", **place | {"endpoint_url": "https://aws.test/a%20path/"})
print("sts", sts.get_caller_identity()["Account"])
print("key", stored["ETag"].strip('"'))
