"""`samebits audit`: a quantized checkpoint, judged alone or beside the model that it was made from."""
