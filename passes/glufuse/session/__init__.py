"""glufuse's InferenceSession, with its cache."""
