from tilegym.cli import main

raise SystemExit(main())
