PYTHON ?= python3

.PHONY: lab test test-slow lint book bench install clean

lab test test-slow lint book bench install:
	@$(PYTHON) tasks.py $@ $(if $(CPU),--cpu) $(ARGS)

clean:
	rm -rf book/_build dist
