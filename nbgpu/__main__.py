from nbgpu.cli import main

raise SystemExit(main())
