"""Translates OpenAI's request bodies and response objects, without HTTP."""
